"""What every REST route shares: the base view, request fields, uploads and downloads."""
