"""What a run leaves for people: tables, plots and the page that holds them."""
