"""`tvmpack tune`, and the records that it leaves for builds. Importing it brings in nothing."""
