"""Tables, figures and the HTML page, computed from stored study results."""
