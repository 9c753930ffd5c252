"""The attention call, from the public function down to the extension module."""
