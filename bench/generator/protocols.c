#define _GNU_SOURCE
#include "protocols.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "sockets.h"

enum { LINE = 256 };

#define GET "GET /subscribe/t HTTP/1.1\r\nHost: 127.0.0.1\r\n"
#define UPGRADE \
    "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n" \
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"

long json, topics, groups = 1;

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
    if (put(fd, text, strlen(text)) != (ssize_t)strlen(text)) die("write");
}

static void command(int fd, const char *words) {
    char text[2 * LINE];
    put_command(text, words, 0);
    say(fd, text);
}

static void expect(int fd, const char *text) {
    char reply[4096];
    for (size_t have = 0; !memmem(reply, have, text, strlen(text));) {
        ssize_t n = get(fd, reply + have, sizeof reply - have);
        if (n <= 0) die("no answer to the greeting");
        have += n;
    }
}

static int dial(enum protocol protocol, int port) {
    int fd = connect_to(port);
    if (protocol == NATS || protocol == JETSTREAM) say(fd, "CONNECT {\"verbose\":false}\r\n");
    if (protocol == NATIVE) {
        char hello[LINE];
        sprintf(hello, "SW.HELLO 1 generator-%d-%d 0 60000", getpid(), fd);
        command(fd, "HELLO 3");
        command(fd, hello);
        expect(fd, "max_arguments");
    }
    return fd;
}

/* A request to JetStream's API, whose answer must hold `created`. */
static void create(int fd, const char *subject, const char *body) {
    char text[3 * LINE];
    sprintf(text, "SUB api.%d 9\r\nPUB $JS.API.%s api.%d %zu\r\n%s\r\n", fd, subject, fd, strlen(body), body);
    say(fd, text), expect(fd, "\"created\"");
}

/* It has a place of its own in the stream, as Seawall's receivers have, and acknowledges nothing. */
static void consume(int fd) {
    char text[LINE];
    sprintf(text, "SUB d.%d 1\r\n", fd), say(fd, text);
    sprintf(text, "{\"stream_name\":\"S\",\"config\":{\"deliver_subject\":\"d.%d\",\"ack_policy\":\"none\"}}", fd);
    create(fd, "CONSUMER.CREATE.S", text);
}

static void subscribe_to_many(int fd, enum protocol protocol, long group) {
    char text[LINE];
    for (long topic = group; topic < topics; topic += groups) {
        sprintf(text, protocol == NATS ? "SUB t%ld %ld\r\n" : "SUBSCRIBE t%ld\r\n", topic, topic);
        say(fd, text);
    }
    say(fd, protocol == NATS ? "PING\r\n" : "PING done\r\n"), expect(fd, protocol == NATS ? "PONG" : "done");
}

int open_receiver(enum protocol protocol, int port, long group) {
    int fd = dial(protocol, port);
    char subscribe[LINE];
    sprintf(subscribe, "SW.SUBSCRIBE 1 10000 t window %d", CREDIT_WINDOW);
    if (topics) subscribe_to_many(fd, protocol, group);
    if (protocol == JETSTREAM) consume(fd);
    if (protocol == NATS && !topics) say(fd, "SUB t 1\r\nPING\r\n"), expect(fd, "PONG");
    if (protocol == RESP && !topics) command(fd, "SUBSCRIBE t"), expect(fd, ":1\r\n");
    if (protocol == NATIVE) command(fd, subscribe), expect(fd, "claim");
    if (protocol == WEBSOCKET) say(fd, GET UPGRADE "\r\n"), expect(fd, "HTTP/1.1 101");
    if (protocol == SSE) say(fd, GET "Accept: text/event-stream\r\n\r\n"), expect(fd, "retry:");
    fcntl(fd, F_SETFL, O_NONBLOCK);
    return fd;
}

int open_publisher(enum protocol protocol, int port) {
    int fd = dial(protocol, port);
    if (protocol != NATIVE) say(fd, "PING\r\n"), expect(fd, "PONG");
    if (protocol == JETSTREAM) {
        create(fd, "STREAM.CREATE.S", "{\"name\":\"S\",\"subjects\":[\"t\"],\"storage\":\"file\"}");
        say(fd, "SUB a 1\r\n");
    }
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
    char topic[24] = "t";
    int length = topics ? sprintf(topic, "t%ld", number % topics) : 1;
    if (protocol == RESP) at += sprintf(at, "*3\r\n$7\r\nPUBLISH\r\n$%d\r\n%s\r\n$%d\r\n", length, topic, size);
    else at += sprintf(at, "PUB %s %s%d\r\n", topic, protocol == JETSTREAM ? "a " : "", size);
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
