import { h, show } from "./dom";
import { button, messageOf, toast } from "./widgets";

const TYPES = ["image/jpeg", "image/png", "image/webp"];
/** A request may have 16 MiB, and Base64 adds a third. */
const MOST_BYTES = 11 * 2 ** 20;

export interface Attachment {
  name: string;
  bytes: number;
  /** A data URL. */
  url: string;
}

export function thumbnail({ name, url }: Attachment): HTMLElement {
  return h("img", { class: "thumbnail", src: url, alt: name });
}

function dataUrlOf(file: File): Promise<string> {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result as string);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read`));
    reader.readAsDataURL(file);
  });
}

/** The images that go with the next message. */
export class Attachments {
  readonly list = h("div", { class: "attachments" });
  private readonly picker = h("input", {
    type: "file",
    accept: TYPES.join(),
    multiple: true,
    hidden: true,
    "aria-label": "Images",
  });
  readonly controls = [this.picker, button("Add image", () => this.picker.click())];
  private images: Attachment[] = [];

  /** Images may also be pasted into `message`. */
  constructor(message: HTMLElement) {
    this.picker.onchange = () => {
      void this.add([...(this.picker.files ?? [])]);
      this.picker.value = "";
    };
    message.onpaste = (event) => void this.add([...(event.clipboardData?.files ?? [])]);
  }

  get isEmpty(): boolean {
    return this.images.length === 0;
  }

  take(): Attachment[] {
    const taken = this.images;
    this.replace([]);
    return taken;
  }

  private async add(files: File[]): Promise<void> {
    for (const file of files) {
      const bytes = this.images.reduce((sum, image) => sum + image.bytes, file.size);
      if (!TYPES.includes(file.type)) toast(`${file.name} is no JPEG, PNG or WebP`);
      else if (bytes > MOST_BYTES) toast(`With ${file.name}, the images would pass 11 MiB`);
      else
        await dataUrlOf(file).then(
          (url) => this.replace([...this.images, { name: file.name, bytes: file.size, url }]),
          (error: unknown) => toast(messageOf(error)),
        );
    }
  }

  private replace(images: Attachment[]): void {
    this.images = images;
    show(
      this.list,
      images.map((image) =>
        h(
          "button",
          {
            title: `Remove ${image.name}`,
            "aria-label": `Remove ${image.name}`,
            onclick: () => this.replace(this.images.filter((other) => other !== image)),
          },
          thumbnail(image),
        ),
      ),
    );
  }
}
