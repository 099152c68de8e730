"""Every private torch API and version shim that ckconf uses, each with its reason."""
