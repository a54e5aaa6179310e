"""The formats of annotations: for each, where its files lie and what they say."""
