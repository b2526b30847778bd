"""Where a text comes from, and how it is cleaned. Free of torch."""
