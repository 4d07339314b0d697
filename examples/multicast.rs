//! One UD QP sends to a multicast group, and two others hear it.
//!
//! ```sh
//! cargo run --example multicast
//! ```

#![forbid(unsafe_code)]

use std::{error::Error, net::Ipv4Addr, time::Duration};

use cm_client::Group;
use libibverbs_rs::{Discovery, GidFilter, GidKind, Request, Ud};

/// From the range that an organisation may use as it likes.
const ADDRESS: Ipv4Addr = Ipv4Addr::new(239, 1, 2, 3);
const NEWS: [&[u8]; 3] = [b"one", b"two", b"three"];

fn main() -> Result<(), Box<dyn Error>> {
    let context = Discovery::new().shm(true).open()?;
    let pd = context.create_pd()?;

    // On RoCE a GID is an IP address of the device. Elsewhere the routing table finds the interface.
    let mut group = Group::new(ADDRESS);
    let port = context.active_port()?.ok_or("no port is active")?;
    if let Some(entry) = port.routable_gid(&GidFilter::new().kind(GidKind::RoceV2)) {
        group = group.source(entry.gid());
    }

    let mut hearers = Vec::new();
    for _ in 0..2 {
        let cq = context.create_cq(32)?;
        let mut qp = pd.create_qp::<Ud>(&cq)?;
        for _ in NEWS {
            qp.receive(0, pd.buffer(128)?)?;
        }
        hearers.push((group.join(&qp)?, qp, cq));
    }

    let mut cq = context.create_cq(32)?;
    let mut speaker = pd.create_qp::<Ud>(&cq)?;
    let membership = group.send_only(true).join(&speaker)?;
    let (device, gid, qkey) = (context.device().name(), membership.gid(), membership.qkey());
    println!("joined {ADDRESS} on {device}: GID {gid}, Q_Key {qkey:#x}, MTU {}", membership.mtu());

    let everyone = membership.destination(&pd)?;
    for news in NEWS {
        speaker.post(Request::send_to(news, &everyone))?;
        cq.wait()?.check()?;
    }

    // Dropping each membership leaves the group.
    for (hearer, (_membership, _qp, mut cq)) in hearers.into_iter().enumerate() {
        let mut heard = Vec::new();
        while heard.len() < NEWS.len()
            && let Some(completion) = cq.wait_timeout(Duration::from_millis(500))?
        {
            heard.push(completion.into_buffer()?.to_vec());
        }
        // A network may lose datagrams, or not bring them back to their own host. shm0 loses none.
        assert!(heard.iter().all(|news| NEWS.contains(&&news[..])));
        assert!(device != "shm0" || heard == NEWS);
        println!("member {hearer} heard {} of {} datagrams", heard.len(), NEWS.len());
    }
    Ok(())
}
