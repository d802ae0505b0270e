"""Data in the forms that people have it in. Only a .pt file needs torch."""
