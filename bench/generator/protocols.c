#define _GNU_SOURCE
#include "protocols.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LINE = 256 };

#define GET "GET /subscribe/t HTTP/1.1\r\nHost: 127.0.0.1\r\n"
#define UPGRADE \
    "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n" \
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"

long json;

void die(const char *what) {
    perror(what);
    exit(2);
}

/* Each of the space-separated `words` as a RESP string, in an array that has `more` items to come. */
static char *put_command(char *at, const char *words, long more) {
    long count = 1 + more;
    for (const char *p = words; *p; p++) count += *p == ' ';
    at += sprintf(at, "*%ld\r\n", count);
    for (int n; *words; words += n + (words[n] == ' ')) {
        n = strcspn(words, " ");
        at += sprintf(at, "$%d\r\n%.*s\r\n", n, n, words);
    }
    return at;
}

static void say(int fd, const char *text) {
    if (write(fd, text, strlen(text)) != (ssize_t)strlen(text)) die("write");
}

static void command(int fd, const char *words) {
    char text[2 * LINE];
    put_command(text, words, 0);
    say(fd, text);
}

static void expect(int fd, const char *text) {
    char reply[4096];
    for (size_t have = 0; !memmem(reply, have, text, strlen(text));) {
        ssize_t n = read(fd, reply + have, sizeof reply - have);
        if (n <= 0) die("no answer to the greeting");
        have += n;
    }
}

static int dial(enum protocol protocol, int port) {
    struct sockaddr_in to = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    struct timeval patience = {10, 0};
    int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    if (connect(fd, (struct sockaddr *)&to, sizeof to)) die("connect");
    if (protocol == NATS) say(fd, "CONNECT {\"verbose\":false}\r\n");
    if (protocol == NATIVE) {
        char hello[LINE];
        sprintf(hello, "SW.HELLO 1 generator-%d-%d 0 60000", getpid(), fd);
        command(fd, "HELLO 3");
        command(fd, hello);
        expect(fd, "max_arguments");
    }
    return fd;
}

int open_receiver(enum protocol protocol, int port) {
    int fd = dial(protocol, port);
    char subscribe[LINE];
    sprintf(subscribe, "SW.SUBSCRIBE 1 10000 t window %d", CREDIT_WINDOW);
    if (protocol == NATS) say(fd, "SUB t 1\r\nPING\r\n"), expect(fd, "PONG");
    if (protocol == RESP) command(fd, "SUBSCRIBE t"), expect(fd, ":1\r\n");
    if (protocol == NATIVE) command(fd, subscribe), expect(fd, "claim");
    if (protocol == WEBSOCKET) say(fd, GET UPGRADE "\r\n"), expect(fd, "HTTP/1.1 101");
    if (protocol == SSE) say(fd, GET "Accept: text/event-stream\r\n\r\n"), expect(fd, "retry:");
    fcntl(fd, F_SETFL, O_NONBLOCK);
    return fd;
}

int open_publisher(enum protocol protocol, int port) {
    int fd = dial(protocol, port);
    if (protocol != NATIVE) say(fd, "PING\r\n"), expect(fd, "PONG");
    fcntl(fd, F_SETFL, O_NONBLOCK);
    return fd;
}

void send_credit(int fd, long taken) {
    char credit[LINE];
    sprintf(credit, "SW.CREDIT 1 %ld %d 0", taken, CREDIT_WINDOW);
    command(fd, credit);
}

static char *put_payload(char *at, int size, int64_t due, long number) {
    memset(at, 'x', size);
    char *header = json ? at + 1 : at;
    sprintf(header, "%c%016llx %08lx", json ? JSON_MARK : MARK, (long long)due, number);
    header[HEADER - 1] = ' ';
    if (json) at[0] = at[size - 1] = '"';
    return mempcpy(at + size, "\r\n", 2);
}

char *put_publish(char *at, enum protocol protocol, int size, int64_t due, long number) {
    at += sprintf(at, protocol == NATS ? "PUB t %d\r\n" : "*3\r\n$7\r\nPUBLISH\r\n$1\r\nt\r\n$%d\r\n", size);
    return put_payload(at, size, due, number);
}

char *put_native_batch(char *at, long count) {
    static long id;
    char words[LINE];
    sprintf(words, "SW.DONE %ld", ++id); /* nothing is ever sent again */
    at = put_command(at, words, 0);
    sprintf(words, "SW.PUBLISH %ld 10000 t", id);
    return put_command(at, words, 2 * count);
}

char *put_keyed(char *at, long key, int size, int64_t due, long number) {
    return put_payload(at + sprintf(at, "$6\r\n%06lx\r\n$%d\r\n", key, size), size, due, number);
}
