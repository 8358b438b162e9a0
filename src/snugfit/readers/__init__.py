"""Files, folders and hub data sets as rows."""
