/* The least that any server must do to fan out: one blocking write to each subscriber of whatever the publisher sent.
 * It parses, stores and answers nothing. A PUBLISH has as many bytes as the message that a subscriber gets.
 *
 *   plain_writes PORT
 */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_SUBSCRIBERS = 1 << 16, BUFFER = 1 << 18 };

static int subscribers[MAX_SUBSCRIBERS], count;
static char bytes[BUFFER];

/* Returns the connection if it is the publisher's, which opens with PING. */
static int greet(int fd) {
    int on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (read(fd, bytes, BUFFER) <= 0) return -1;
    if (!memcmp(bytes, "PING", 4)) return write(fd, "+PONG\r\n", 7) > 0 ? fd : -1;
    if (count < MAX_SUBSCRIBERS && write(fd, ":1\r\n", 4) > 0) subscribers[count++] = fd;
    return -1;
}

int main(int argc, char **argv) {
    struct sockaddr_in here = {AF_INET, htons(argc > 1 ? atoi(argv[1]) : 0), {htonl(INADDR_LOOPBACK)}, {0}};
    struct pollfd ready[] = {{socket(AF_INET, SOCK_STREAM, 0), POLLIN, 0}, {-1, POLLIN, 0}};
    signal(SIGPIPE, SIG_IGN);
    if (bind(ready[0].fd, (struct sockaddr *)&here, sizeof here) || listen(ready[0].fd, 4096)) return 1;
    for (int publisher; poll(ready, 2, -1) > 0;) {
        if (ready[0].revents && (publisher = greet(accept(ready[0].fd, NULL, NULL))) >= 0) ready[1].fd = publisher;
        if (!ready[1].revents) continue;
        ssize_t size = read(ready[1].fd, bytes, BUFFER);
        if (size <= 0) ready[1].fd = -1;
        for (int i = 0; i < count && size > 0; i++)
            if (subscribers[i] >= 0 && write(subscribers[i], bytes, size) < 0) subscribers[i] = -1;
    }
}
