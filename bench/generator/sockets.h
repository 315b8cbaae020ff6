/* Sockets to 127.0.0.1, in the clear or under TLS. `get` and `put` return as `read` and `write` do. */
#include <sys/types.h>

extern long tls;

void die(const char *what);
int connect_to(int port, int greets); /* a server that `greets` sends one line in the clear before TLS starts */
ssize_t get(int fd, char *bytes, size_t size);
ssize_t put(int fd, const char *bytes, size_t size);
