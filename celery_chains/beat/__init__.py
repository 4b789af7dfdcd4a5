"""Beat's side: store what the app declares, and fire what is due."""
