"""The proxy under /proxy/{cache}/{upstream}/. It stands outside Django, so a hit pays for none of its handling."""
