"""Tables, plots and widgets. They read results and never measure."""
