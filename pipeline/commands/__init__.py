"""The commands' arguments and output, one module for each group of commands.

Every run imports all of these modules, so each command imports its heavy dependencies inside its function.
"""
