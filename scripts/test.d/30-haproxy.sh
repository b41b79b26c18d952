# The router's configuration is tested under a real HAProxy.

PATH=$PATH:/usr/sbin
have haproxy || (system_install haproxy haproxy haproxy) || leave_out fleet::router:: "they need HAProxy"
