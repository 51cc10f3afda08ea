"""What SGLang's dumper offers beyond `dump`: console lines, module hooks, parallel ranks and control over HTTP."""
