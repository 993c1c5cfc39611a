"""`alpha="auto"`: alpha follows how well the model predicts rows that training leaves out."""
