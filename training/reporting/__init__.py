"""`report.html` and the trackers: what a run shows to people."""
