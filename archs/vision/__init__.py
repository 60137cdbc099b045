"""The projectors of the models that see images, and the text models that exist only inside those."""
