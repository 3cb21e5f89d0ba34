"""The review page: an HTML file in which a person checks predictions and labels stays."""
