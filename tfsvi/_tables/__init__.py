"""Raw tables: how columns are read, how they become features, and the estimators that fit them."""
