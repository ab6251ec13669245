// A replica in Java, with nothing but the JDK (17 or later). It follows docs/replica-protocol.md.
//
//     java JavaReplica.java SERVER_URL SERVICE REPLICA_ID [CAPACITY]
//
// It answers each request with its id and the request's body, after ?sleep=SECONDS if given.
// Put your own work in `answer`. TRIO_LONGPOLL_TOKEN holds the server's token, if it has one.

import static java.nio.charset.StandardCharsets.UTF_8;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.io.OutputStream;
import java.net.InetSocketAddress;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.time.Duration;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

public class JavaReplica {
    public static void main(String[] args) throws Exception {
        if (args.length < 3 || args.length > 4) {
            System.err.println("usage: java JavaReplica.java SERVER_URL SERVICE REPLICA_ID [CAPACITY]");
            System.exit(2);
        }
        String id = args[2];
        int capacity = args.length > 3 ? Integer.parseInt(args[3]) : 100;

        // Without this, each response waits some 40 ms for the acknowledgement of its head.
        System.setProperty("sun.net.httpserver.nodelay", "true");
        // Past this many, the server closes a connection that it has just promised to keep.
        System.setProperty("sun.net.httpserver.maxIdleConnections", "100000");
        Admission admission = new Admission(capacity);
        HttpServer server = HttpServer.create(new InetSocketAddress("127.0.0.1", 0), 4096);
        server.setExecutor(Executors.newCachedThreadPool());
        server.createContext("/", exchange -> handle(exchange, admission, id));
        server.start();

        String record = "{\"address\": \"http://127.0.0.1:%s\", \"max_ongoing_requests\": %s}"
                .formatted(server.getAddress().getPort(), capacity);
        Registration registration = new Registration(args[0], "replicas/" + args[1] + "/" + id, record);
        Thread renewing = new Thread(registration::hold);
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            try {
                registration.stop.countDown();
                renewing.join();
                admission.drain();
            } catch (InterruptedException interrupted) {
                Thread.currentThread().interrupt();
            }
            server.stop(0);
        }));
        renewing.start();
    }

    /** The application. */
    static byte[] answer(String id, URI target, byte[] body) throws InterruptedException {
        Matcher sleep = Pattern.compile("(?:^|&)sleep=([0-9.]+)").matcher("" + target.getQuery());
        if (sleep.find()) {
            Thread.sleep(Math.round(Double.parseDouble(sleep.group(1)) * 1000));
        }
        return (id + ":" + new String(body, UTF_8)).getBytes(UTF_8);
    }

    static void handle(HttpExchange exchange, Admission admission, String id) throws IOException {
        admission.arrive();
        try (exchange) {
            // Read even what is refused: closing on an unread body could destroy the refusal.
            byte[] body = exchange.getRequestBody().readAllBytes();
            boolean probe = exchange.getRequestURI().getPath().endsWith("/_replica/probe");
            String state = admission.admit(probe);
            int status = state.equals("ok") ? 200 : 503;
            byte[] reply = (state + "\n").getBytes(UTF_8);
            if (status == 200 && !probe) {
                try {
                    reply = answer(id, exchange.getRequestURI(), body);
                } catch (InterruptedException | RuntimeException error) {
                    error.printStackTrace();
                    status = 500;
                    reply = "the replica failed; its log has the cause\n".getBytes(UTF_8);
                } finally {
                    admission.release(); // Before the reply, or the next request could be refused.
                }
            }
            String token = exchange.getRequestHeaders().getFirst("Replica-Token");
            if (token != null) {
                String report = token + " " + state + " " + admission.queueLength();
                exchange.getResponseHeaders().set("Replica-Report", report);
            }
            if (admission.isDraining()) {
                exchange.getResponseHeaders().set("Connection", "close");
            }
            boolean head = exchange.getRequestMethod().equals("HEAD");
            exchange.sendResponseHeaders(status, head ? -1 : reply.length);
            try (OutputStream out = exchange.getResponseBody()) {
                if (!head) {
                    out.write(reply);
                }
            }
        } finally {
            admission.leave();
        }
    }

    /** Counts the requests under way, and takes or refuses the next. */
    static class Admission {
        private final int capacity;
        private int ongoing;
        private int unanswered; // Refusals, probes and replies on their way out too.
        private long lastRefusal;
        private boolean draining;

        Admission(int capacity) {
            this.capacity = capacity;
        }

        synchronized String admit(boolean probe) {
            if (probe) {
                return draining ? "draining" : "ok";
            }
            if (draining || ongoing >= capacity) {
                lastRefusal = System.nanoTime();
                return draining ? "draining" : "busy";
            }
            ongoing++;
            return "ok";
        }

        synchronized void release() { ongoing--; }
        synchronized void arrive() { unanswered++; }
        synchronized void leave() { unanswered--; }
        synchronized int queueLength() { return ongoing; }
        synchronized boolean isDraining() { return draining; }

        /** Refuses from now on, and waits until all is answered and the routers are quiet. */
        synchronized void drain() throws InterruptedException {
            draining = true;
            long began = lastRefusal = System.nanoTime();
            while ((unanswered > 0 || secondsSince(lastRefusal) < 1) && secondsSince(began) < 30) {
                wait(20);
            }
        }

        private static double secondsSince(long nanoTime) {
            return (System.nanoTime() - nanoTime) / 1e9;
        }
    }

    /** Holds the replica's key under a lease, and puts it back when the lease was lost. */
    static class Registration {
        private static final int TTL_SECONDS = 9;

        final CountDownLatch stop = new CountDownLatch(1);
        private final HttpClient client =
                HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
        private final String server;
        private final String key;
        private final String record;
        private String lease;
        private boolean listed;
        private boolean wasListed;

        Registration(String server, String key, String record) {
            this.server = server.replaceAll("/+$", "");
            this.key = key;
            this.record = record;
        }

        void hold() {
            try {
                do {
                    try {
                        renew();
                    } catch (IOException error) {
                        listed = false;
                        System.err.println("cannot register for now: " + error);
                    }
                } while (!stop.await(listed ? TTL_SECONDS / 3 : 1, TimeUnit.SECONDS));
                if (lease != null) {
                    send("DELETE", "/v1/leases/" + lease, "", 404);
                }
            } catch (IOException | InterruptedException error) {
                System.err.println("the lease is left to expire: " + error);
            }
        }

        private void renew() throws IOException, InterruptedException {
            if (lease != null && send("PUT", "/v1/leases/" + lease, "", 404) == null) {
                lease = null;
                listed = false;
            }
            if (lease == null) {
                String granted = send("POST", "/v1/leases", "{\"ttl\": " + TTL_SECONDS + "}", 0);
                Matcher id = Pattern.compile("\"id\"\\s*:\\s*\"([^\"]+)\"").matcher(granted);
                if (!id.find()) {
                    throw new IOException("the server granted no lease: " + granted);
                }
                lease = id.group(1);
            }
            if (!listed) {
                // The first time, take the key over. Later, leave it to a successor that has it.
                String expect = wasListed ? quote(key) + ": null" : "";
                String publish = "{\"set\": {%s: %s}, \"lease\": %s, \"expect\": {%s}}"
                        .formatted(quote(key), record, quote(lease), expect);
                send("POST", "/v1/publish", publish, 409);
                listed = wasListed = true;
            }
        }

        /** Returns the response's body, or null if its status is the tolerated one. */
        private String send(String method, String path, String body, int tolerated)
                throws IOException, InterruptedException {
            HttpRequest.Builder request = HttpRequest.newBuilder(URI.create(server + path))
                    .method(method, HttpRequest.BodyPublishers.ofString(body))
                    .header("Content-Type", "application/json")
                    .timeout(Duration.ofSeconds(TTL_SECONDS / 3));
            String token = System.getenv("TRIO_LONGPOLL_TOKEN");
            if (token != null) {
                request.header("Authorization", "Bearer " + token);
            }
            var response = client.send(request.build(), HttpResponse.BodyHandlers.ofString());
            if (response.statusCode() == tolerated) {
                return null;
            }
            if (response.statusCode() >= 300) {
                throw new IOException(method + " " + path + ": " + response.body());
            }
            return response.body();
        }

        private static String quote(String text) {
            StringBuilder json = new StringBuilder("\"");
            for (char c : text.toCharArray()) {
                json.append(c < ' ' || c == '"' || c == '\\' ? "\\u%04x".formatted((int) c) : c);
            }
            return json.append('"').toString();
        }
    }
}
