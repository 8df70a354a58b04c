"""Other libraries' experts blocks. Each library is imported when it is first used."""
