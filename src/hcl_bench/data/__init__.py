"""Reading, splitting and preprocessing the data sets."""
