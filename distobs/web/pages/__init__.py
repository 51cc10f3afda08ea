"""One file for each page, which declares it in `ROUTES` and builds its content. `page` has what they share."""
