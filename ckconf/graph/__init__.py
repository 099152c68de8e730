"""One call's ops as data, and the partition of them into what is held and what runs again."""
