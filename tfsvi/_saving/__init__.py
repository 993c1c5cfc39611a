"""What a model keeps beside its weights, how that is saved, and how old files are read."""
