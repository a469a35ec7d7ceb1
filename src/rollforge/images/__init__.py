"""Images in messages. Content stays a string, in which each image is a reference to a content-addressed store."""
