"""A dataset's figures for people: `report.html`, and the tables that the commands print."""
