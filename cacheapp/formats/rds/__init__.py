"""R's serialisation format, as far as plain data goes."""
