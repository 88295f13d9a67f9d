//! The client against a server that says exactly what it is told to, cut wherever it is told to.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

use super::*;

struct Script {
    pieces: Vec<Vec<u8>>,
    closes: bool,
}

struct Server {
    url: String,
    scripts: mpsc::UnboundedSender<Script>,
    connections: Arc<AtomicUsize>,
}

impl Server {
    async fn start() -> Server {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, connections) = (format!("http://{}/", listener.local_addr().unwrap()), Arc::<AtomicUsize>::default());
        let (scripts, waiting) = mpsc::unbounded_channel();
        let (waiting, count) = (Arc::new(tokio::sync::Mutex::new(waiting)), connections.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                count.fetch_add(1, Relaxed);
                tokio::spawn(answer(stream, waiting.clone()));
            }
        });
        Server { url, scripts, connections }
    }

    async fn get(&self, http: &Http, script: Script) -> Result<Body, Fault> {
        self.scripts.send(script).unwrap();
        Ok(http.send(Request::get(&self.url).body(Payload::default()).unwrap()).await?.into_body())
    }
}

async fn answer(stream: TcpStream, scripts: Arc<tokio::sync::Mutex<mpsc::UnboundedReceiver<Script>>>) -> Option<()> {
    stream.set_nodelay(true).unwrap();
    let mut lines = BufReader::new(stream).lines();
    loop {
        while !lines.next_line().await.ok()??.is_empty() {}
        let script = scripts.lock().await.recv().await?;
        for (index, piece) in script.pieces.iter().enumerate() {
            if index > 0 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            lines.get_mut().write_all(piece).await.ok()?;
        }
        if script.closes {
            return None;
        }
    }
}

fn sized(headers: &str, len: usize, body: &[u8]) -> Vec<u8> {
    [format!("HTTP/1.1 200 OK\r\n{headers}content-length: {len}\r\n\r\n").as_bytes(), body].concat()
}

fn chunked(body: &[u8], chunk: usize) -> Vec<u8> {
    let mut reply = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n".to_vec();
    for chunk in body.chunks(chunk).chain([&[][..]]) {
        reply.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    }
    reply
}

fn in_pieces(rng: &mut fastrand::Rng, reply: Vec<u8>, closes: bool) -> Script {
    let mut cuts: Vec<_> = (0..rng.usize(..3)).map(|_| rng.usize(1..reply.len())).chain([0, reply.len()]).collect();
    cuts.sort();
    Script { pieces: cuts.windows(2).map(|cut| reply[cut[0]..cut[1]].to_vec()).collect(), closes }
}

async fn read_all(rng: &mut fastrand::Rng, mut body: Body) -> Result<Vec<u8>, Fault> {
    if rng.u8(..4) == 0 {
        return Ok(body.collect().await?.to_bytes().to_vec());
    }
    let (mut all, mut buffer) = (Vec::new(), vec![0; 1 << rng.u8(6..18)]);
    loop {
        match body.read(&mut buffer).await? {
            0 => return Ok(all),
            count => all.extend(&buffer[..count]),
        }
    }
}

fn some_bytes(rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = vec![0; rng.usize(..1 << rng.clone().u8(1..19))];
    rng.fill(&mut bytes);
    bytes
}

#[tokio::test]
async fn whole_replies_in_any_pieces_arrive_whole_over_one_connection() {
    let (server, http, rng) = (Server::start().await, Http::default(), &mut fastrand::Rng::with_seed(1));
    for _ in 0..300 {
        let body = some_bytes(rng);
        let reply = if rng.bool() { sized("", body.len(), &body) } else { chunked(&body, rng.usize(100..20_000)) };
        let received = server.get(&http, in_pieces(rng, reply, false)).await.unwrap();
        assert!(read_all(rng, received).await.unwrap() == body);
    }
    assert_eq!(server.connections.load(Relaxed), 1);
}

#[tokio::test]
async fn no_reply_that_is_cut_left_or_overlong_leaks_into_the_next() {
    let (server, http, rng) = (Server::start().await, Http::default(), &mut fastrand::Rng::with_seed(2));
    for turn in 0..300 {
        let body = some_bytes(rng);
        let (reply, closes) = match turn % 5 {
            0 => (sized("", body.len() + 1, &body), true),
            1 => (sized("", body.len(), &[&body[..], &sized("", 5, b"stray")].concat()), false),
            2 => (sized("connection: close\r\n", body.len(), &body), true),
            3 => (sized("", body.len(), &body), true),
            _ => (sized("", body.len(), &body), false),
        };
        let script = if turn % 5 == 1 { Script { pieces: vec![reply], closes } } else { in_pieces(rng, reply, closes) };
        let mut received = server.get(&http, script).await.unwrap();
        match turn % 5 {
            0 => assert!(read_all(rng, received).await.is_err()),
            4 => drop((received.read(&mut [0; 10_000]).await, received)),
            _ => assert!(read_all(rng, received).await.unwrap() == body),
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
        let next = server.get(&http, in_pieces(rng, sized("", 4, b"next"), false)).await.unwrap();
        assert_eq!(read_all(rng, next).await.unwrap(), b"next");
    }
}
