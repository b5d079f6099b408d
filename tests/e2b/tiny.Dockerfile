# The least that an image for E2B's SDKs needs. The context has a static busybox.
FROM scratch
COPY busybox /bin/
RUN ["/bin/busybox", "--install", "-s", "/bin"]
RUN echo root:x:0:0::/root:/bin/sh >/etc/passwd && echo root:x:0: >/etc/group \
  && rm -f /bin/bash && printf '#!/bin/sh\nexec sh "$@"' >/bin/bash && chmod +x /bin/bash
