"""Arrays in, findings out. It opens no files and knows nothing of training."""
