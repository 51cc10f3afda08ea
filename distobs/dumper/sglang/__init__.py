"""What SGLang's dumper offers beyond `dump`."""
