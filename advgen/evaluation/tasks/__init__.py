"""What each kind of model predicts, and how that is scored. `base.py` has the interface."""
