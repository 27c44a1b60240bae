"""What an evaluation leaves for people: tables, pictures, and the record of how it was made."""
