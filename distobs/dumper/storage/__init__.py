"""From a value to its file. The caller's thread copies it into a buffer; the writer's thread does the rest."""
