// Follows every key under a prefix with long polls. For JDK 17 or later, with no other library.
//
//     java JavaClient.java http://127.0.0.1:7411 routes/
//
// Set TRIO_LONGPOLL_TOKEN if the server needs one.

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.io.PrintStream;
import java.net.URI;
import java.net.URLEncoder;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.time.Duration;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.function.Consumer;

public class JavaClient {
    public static void main(String[] args) throws InterruptedException {
        var out = new PrintStream(System.out, true, UTF_8);
        follow(args[0], args.length > 1 ? args[1] : "", System.getenv("TRIO_LONGPOLL_TOKEN"), out::println);
    }

    /** Passes on the state, as keys and their JSON, after each change. Ends only if refused. */
    static void follow(String url, String prefix, String token, Consumer<Map<String, String>> onChange)
            throws InterruptedException {
        var http = HttpClient.newBuilder().connectTimeout(Duration.ofSeconds(5)).build();
        var state = new TreeMap<String, String>();
        String cursor = "";
        double delay = 0.25;
        while (true) {
            var target = URI.create(url + "/v1/listen?wait=20&prefix=" + URLEncoder.encode(prefix, UTF_8)
                    + "&since=" + URLEncoder.encode(cursor, UTF_8));
            var request = HttpRequest.newBuilder(target).timeout(Duration.ofSeconds(30));
            if (token != null) request.header("Authorization", "Bearer " + token);
            try {
                var response = http.send(request.build(), HttpResponse.BodyHandlers.ofString(UTF_8));
                if (response.statusCode() >= 500) throw new IOException(response.body());
                if (response.statusCode() != 200) throw new IllegalStateException(response.body());

                var batch = members(response.body());
                var changed = members(batch.get("changed"));
                var removed = parts(batch.get("removed"));
                boolean whole = !parts(batch.get("complete")).isEmpty();
                if (whole) state.clear();
                removed.forEach(key -> state.remove(text(key)));
                changed.forEach((key, update) -> state.put(key, members(update).get("value")));
                cursor = text(batch.get("snapshot_id"));
                delay = 0.25;
                if (whole || !changed.isEmpty() || !removed.isEmpty()) onChange.accept(state);
            } catch (IOException error) {
                System.err.println(error + "; trying again");
                Thread.sleep((long) (1000 * delay * (0.5 + Math.random())));
                delay = Math.min(2 * delay, 8);
            }
        }
    }

    // The JDK has no JSON parser. These three take JSON apart one level at a time; in a real
    // program, use the library that you have.

    /** The elements of an array, or the names and values of an object in turn, as JSON. */
    static List<String> parts(String json) {
        var parts = new ArrayList<String>();
        int depth = 0, start = 0;
        boolean quoted = false;
        for (int at = 0; at < json.length(); at++) {
            char c = json.charAt(at);
            if (quoted) {
                if (c == '\\') at++;
                else quoted = c != '"';
            } else if (c == '"') {
                quoted = true;
            } else if (c == '{' || c == '[') {
                if (depth++ == 0) start = at + 1;
            } else if (c == '}' || c == ']' ? --depth == 0 : depth == 1 && (c == ',' || c == ':')) {
                var part = json.substring(start, at).strip();
                if (!part.isEmpty()) parts.add(part);
                start = at + 1;
            }
        }
        return parts;
    }

    static Map<String, String> members(String json) {
        var members = new LinkedHashMap<String, String>();
        var parts = parts(json);
        for (int at = 0; at < parts.size(); at += 2) members.put(text(parts.get(at)), parts.get(at + 1));
        return members;
    }

    static String text(String json) {
        var text = new StringBuilder();
        for (int at = 1; at < json.length() - 1; at++) {
            char c = json.charAt(at);
            if (c == '\\' && json.charAt(++at) == 'u') {
                c = (char) Integer.parseInt(json, at + 1, at + 5, 16);
                at += 4;
            } else if (c == '\\') {
                c = "\"\\/\b\f\n\r\t".charAt("\"\\/bfnrt".indexOf(json.charAt(at)));
            }
            text.append(c);
        }
        return text.toString();
    }
}
