"""Files for the command line: opening screens, and writing tables and reports."""
