"""From the folders of many runs to tables, plots and a page. Nothing here needs torch."""
