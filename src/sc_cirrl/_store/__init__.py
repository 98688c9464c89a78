"""What is in `uns`, `obs` and `obsm`, and how older formats are read."""
