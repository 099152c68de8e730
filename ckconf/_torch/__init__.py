"""Every private torch API and version shim that ckconf uses, each with its reason.

`releases.py` has what differs between the releases that are tested. A later release may drop any private
name. That must cost only the feature that needs the name, so each is reached in one of the ways in
`missing.py`, and never by a plain import at the top of a module.
"""
