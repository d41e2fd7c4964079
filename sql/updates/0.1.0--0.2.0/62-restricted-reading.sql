\as_installed 94-restricted-reading.sql weir.facts
