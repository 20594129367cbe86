"""`tvmpack verify`: compare a bundle with an independent reference."""
