"""A dataset as people see it: single records, and `report.html`."""
