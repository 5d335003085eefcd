"""`lookup batch`: runs a file in OpenAI's batch format through the routes, in process."""
