import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;

/** Fetches each URL with both of the JDK's clients. Without TLS, the newer one asks to switch to HTTP/2. */
public class Fetch {
    public static void main(String[] urls) throws Exception {
        for (String url : urls) {
            URI uri = URI.create(url);
            System.out.print(new String(uri.toURL().openStream().readAllBytes()));
            HttpRequest post = HttpRequest.newBuilder(uri).POST(HttpRequest.BodyPublishers.ofString("data")).build();
            System.out.print(HttpClient.newHttpClient().send(post, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
