"""`diff`: digests of both sides are matched by id, and only the fields whose digests differ are compared."""
