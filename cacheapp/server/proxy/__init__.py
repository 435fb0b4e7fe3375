"""The proxy under /proxy/{cache}/{upstream}/. It is plain WSGI, so a hit pays for none of Django's handling."""
