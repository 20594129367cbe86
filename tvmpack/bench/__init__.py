"""`tvmpack bench`: time a bundle, and hold it to limits."""
