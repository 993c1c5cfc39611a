"""What a user's network takes, returns and does with its variational layers."""
