#include "sockets.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <unistd.h>

enum { MAX_SOCKETS = 1 << 16, RECORD = 1 << 14 };

long tls;
static SSL *sessions[MAX_SOCKETS];

void die(const char *what) {
    perror(what);
    exit(2);
}

int connect_to(int port, int greets) {
    static SSL_CTX *context;
    struct sockaddr_in to = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    struct timeval patience = {10, 0};
    int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    if (fd >= MAX_SOCKETS || connect(fd, (struct sockaddr *)&to, sizeof to)) die("connect");
    if (!tls) return fd;
    for (char byte = 0; greets && byte != '\n';)
        if (read(fd, &byte, 1) != 1) die("no greeting");
    if (!context) context = SSL_CTX_new(TLS_client_method());
    SSL *session = sessions[fd] = SSL_new(context);
    SSL_set_mode(session, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
    SSL_set_fd(session, fd);
    if (SSL_connect(session) != 1) die("TLS handshake");
    return fd;
}

static ssize_t outcome(int fd, int n) {
    int error = SSL_get_error(sessions[fd], n);
    if (error != SSL_ERROR_WANT_READ && error != SSL_ERROR_WANT_WRITE) return n > 0 ? n : 0;
    errno = EAGAIN;
    return -1;
}

/* Under TLS it takes whole records, so that none waits where epoll cannot see it. */
ssize_t get(int fd, char *bytes, size_t size) {
    if (!tls) return read(fd, bytes, size);
    size_t have = 0;
    int n;
    do have += (n = SSL_read(sessions[fd], bytes + have, size - have)) > 0 ? n : 0;
    while (n == RECORD && have + RECORD <= size && fcntl(fd, F_GETFL) & O_NONBLOCK);
    return have ? (ssize_t)have : outcome(fd, n);
}

ssize_t put(int fd, const char *bytes, size_t size) {
    return tls ? outcome(fd, SSL_write(sessions[fd], bytes, size)) : write(fd, bytes, size);
}
